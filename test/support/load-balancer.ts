import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { onCleanUp, tempFolder, untilListening } from "./binary.ts";
import { debianProgram } from "./debian.ts";
import type { Site } from "./site.ts";
import { tlsFilesOf } from "./stand-in.ts";

/**
 * Runs nginx on both of a site's ports, in front of its replicas. Requests go to the replicas in turn, and to the next
 * one only if no connection could be made.
 */
export async function balance(site: Site, replicas: readonly Site[]): Promise<void> {
  const [cert, key] = tlsFilesOf(site);
  const side = (name: "url" | "loopback_url"): string => {
    const { host, protocol } = new URL(site.made[name]);
    const servers = replicas.map((replica) => `server ${new URL(replica.made[name]).host} max_fails=0;`);
    const tls = protocol === "https:" ? `ssl; ssl_certificate ${cert}; ssl_certificate_key ${key}` : "";
    return `upstream ${name} { ${servers.join(" ")} keepalive 32; }
      server { listen 127.0.0.1:${new URL(site.made[name]).port} ${tls};
        location / { proxy_pass ${protocol}//${name}; proxy_set_header Host ${host}; proxy_set_header Connection ""; } }`;
  };
  const folder = tempFolder();
  const paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path ${kind};`);
  writeFileSync(
    join(folder, "nginx.conf"),
    `daemon off; master_process off; pid pid; error_log stderr emerg; events { worker_connections 1000; }
     http { access_log off; ${paths.join(" ")} keepalive_requests 1000000; proxy_http_version 1.1; proxy_buffering off;
       proxy_next_upstream error; proxy_ssl_protocols TLSv1.2 TLSv1.3; ${side("url")} ${side("loopback_url")} }`,
  );
  const nginx = Bun.spawn([debianProgram("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]);
  onCleanUp(() => nginx.kill("SIGKILL"));
  await untilListening(`${site.made.loopback_url}/healthz`);
}
