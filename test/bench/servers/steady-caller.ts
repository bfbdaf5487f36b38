// Sends one small request after another until its input ends, and then prints its longest wait in milliseconds.
const { url, ca, headers, body } = JSON.parse(process.argv[2] ?? "");
const session = new Bun.FetchSession({ proxy: false, tls: { ca } });

async function call(): Promise<number> {
  const started = performance.now();
  const unique = body.replace(/"messageId":"[^"]+"/, `"messageId":"${crypto.randomUUID()}"`);
  const answer = await (await fetch(url, { method: "POST", headers, body: unique, session })).text();
  if (!answer.includes('"result"')) throw new Error(answer);
  return performance.now() - started;
}

let [isOver, worst] = [false, 0];
void Bun.stdin.text().then(() => (isOver = true));
await call();
console.log("ready");
while (!isOver) {
  worst = Math.max(worst, await call());
  await Bun.sleep(5);
}
console.log(worst);

export {};
