// Calls to the service. Addresses are relative, so that the page works under a gateway's prefix.

import { fill, h } from "./dom.js";

export class Refusal extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  static of(status, text) {
    try {
      const { code, detail } = JSON.parse(text);
      if (detail) return new Refusal(code, detail);
    } catch {
      // A gateway's answer is not ours to read.
    }
    return new Refusal(
      "unavailable",
      status ? `The service answered with HTTP ${status}.` : "The service cannot be reached.",
    );
  }
}

export const api = {
  base: new URL(".", location.href).href.replace(/\/$/, ""),

  get key() {
    return sessionStorage.getItem("key");
  },

  get headers() {
    return api.key ? { Authorization: `Bearer ${api.key}` } : {};
  },

  async fetch(path, { method, body, signal } = {}) {
    const headers = { ...api.headers, ...(body && { "Content-Type": "application/json" }) };
    const answer = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }).catch((error) => {
      throw signal?.aborted ? error : Refusal.of(0, "");
    });
    if (!answer.ok) throw Refusal.of(answer.status, await answer.text());
    return answer;
  },

  async json(path, details) {
    return (await api.fetch(path, details)).json();
  },

  /** fetch tells nothing of an upload's progress. Once all is sent it is too late to abort, so this resolves. */
  upload(form, onProgress, signal) {
    return new Promise((resolve, reject) => {
      const request = Object.assign(new XMLHttpRequest(), { onabort: () => reject(signal.reason) });
      request.open("POST", "v1/compilations");
      for (const pair of Object.entries(api.headers)) request.setRequestHeader(...pair);
      request.upload.onprogress = (event) => onProgress(event.loaded, event.total);
      request.onload = request.onerror = () =>
        [200, 202].includes(request.status)
          ? resolve(JSON.parse(request.response))
          : reject(Refusal.of(request.status, request.response));
      const abort = () => request.abort();
      signal.addEventListener("abort", abort);
      request.upload.onload = () => signal.removeEventListener("abort", abort);
      request.send(form);
    });
  },

  /** Yields each server-sent event's data. EventSource cannot send a key. */
  async *events(path, signal) {
    const reader = (await api.fetch(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
    let text = "";
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const events = (text + piece.value).split("\n\n");
      text = events.pop();
      for (const event of events) {
        if (event.startsWith("event: problem")) throw Refusal.of(503, event.slice(event.indexOf("{")));
        if (event.startsWith("data: ")) yield JSON.parse(event.slice(6));
      }
    }
  },

  /** A link fails in silence, so `check` is asked first. It cannot send a key either: then the file passes through the page. */
  downloadLink(spec, text, path, name, check, onError) {
    const save = async (event) => {
      event.preventDefault();
      fill(link, "Downloading…");
      try {
        await check();
        const href = api.key ? URL.createObjectURL(await (await api.fetch(path)).blob()) : path;
        h("a", { href, download: name }).click();
        if (api.key) setTimeout(() => URL.revokeObjectURL(href), 60_000);
      } catch (error) {
        onError(error);
      }
      fill(link, text);
    };
    const link = h(spec, { href: path, download: name, onclick: save }, text);
    return link;
  },
};

export function alertOf(error) {
  return h("p.notice.bad", { role: "alert" }, error.message);
}
