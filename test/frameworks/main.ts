// Usage: main.ts FRAMEWORK serve PORT, or main.ts FRAMEWORK ask TEXT URL TOKEN [URL TOKEN]...
import type { Framework } from "./framework.ts";

const [name, command, first = "", ...targets] = process.argv.slice(2);
const framework: Framework = await import(`./${name}.ts`);

if (command === "serve") {
  await framework.serve(Number(first));
} else {
  const answers: string[][] = [];
  for (let at = 0; at < targets.length; at += 2) answers.push(await framework.ask(targets[at], targets[at + 1], first));
  console.log(JSON.stringify(answers));
  process.exit(0);
}
