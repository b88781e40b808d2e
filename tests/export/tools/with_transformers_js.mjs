// Prints what transformers.js makes of an export.
import { AutoModelForSequenceClassification, AutoTokenizer, env, pipeline } from "@huggingface/transformers";

env.allowRemoteModels = false;
const { folder, kind, texts, query } = JSON.parse(process.argv.at(-1));
const options = { subfolder: "" };
let results;
if (kind === "embedder") {
  const embed = await pipeline("feature-extraction", folder, options);
  results = (await embed(texts, { pooling: "mean", normalize: true })).tolist();
} else if (kind === "reranker") {
  const tokenizer = await AutoTokenizer.from_pretrained(folder);
  const model = await AutoModelForSequenceClassification.from_pretrained(folder, options);
  const inputs = tokenizer(texts.map(() => query), { text_pair: texts, padding: true, truncation: true });
  results = (await model(inputs)).logits.tolist().flat();
} else {
  const classify = await pipeline("text-classification", folder, options);
  const found = await classify(texts, { top_k: null });
  results = found.map((each) => each.sort((a, b) => (a.label < b.label ? -1 : 1)).map((x) => x.score));
}
console.log(JSON.stringify(results));
