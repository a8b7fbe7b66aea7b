// What the pages say of a compilation in a few words.

import { api } from "./api.js";
import { h } from "./dom.js";

const TONES = { verified: "good", approximate: "fair", unverified: "fair", failed: "bad" };

export function pathOf(id) {
  return `v1/compilations/${encodeURIComponent(id)}`;
}

export function titleOf({ label, model, id, compilation }) {
  return label || model?.slice(0, 19) || id || compilation;
}

export function stateOf(text) {
  return h(`span.state.${TONES[text] ?? "plain"}`, text);
}

/** Whether its result has left the cache. Its record outlives that. */
export async function isGone({ id, state }, signal) {
  if (state !== "succeeded") return false;
  const answer = await fetch(`${pathOf(id)}/bundle.zip`, { method: "HEAD", headers: api.headers, signal });
  return answer.status === 404;
}

/** A name for its downloads that no other result's has, such as "resnet-cpu-avx2-5d41a0". */
export function stemOf({ label, summary, files }) {
  const model = label.replace(/^.*[/\\]|\.(onnx|onnxtxt|onnxtext|zip)$/gi, "").slice(0, 60) || "model";
  const words = [model, summary.target, files["report.json"].slice(7, 13)].filter(Boolean);
  return words.join("-").replace(/[^\p{L}\p{N}_.-]+/gu, "-");
}
