/** The server imports browser.js as text. The tsconfig.json beside it checks that script against the browser's types. */
declare const script: string;
export default script;
