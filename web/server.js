// Questions to the pack's routes.

import { api } from "../../scripts/api.js";

const RETRY_MS = 3000;

export async function post(route, request, signal) {
  const response = await api.fetchApi(`/glyph_encoder/${route}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(request),
    signal,
  });
  return response.json();
}

/** A question that keeps changing. It is sent once it has stood still for a tick. */
export class Question {
  seen; // at the last tick, as JSON
  asked; // what `answer` is, or will be, the answer to
  answer = {};

  /** The latest answer, or `{unreachable: true}`. A new `occasion` asks the same thing again. */
  ask(route, request, occasion) {
    const key = JSON.stringify([request, occasion]);
    if (key === this.seen && key !== this.asked) this.send(route, request, key);
    this.seen = key;
    return this.answer;
  }

  async send(route, request, key) {
    this.asked = key;
    this.pending?.abort();
    const { signal } = (this.pending = new AbortController());
    const answer = await post(route, request, signal).catch(() => ({ unreachable: true }));
    if (signal.aborted) return;
    this.answer = answer;
    if (!answer.unreachable) return;
    setTimeout(() => {
      if (!signal.aborted) this.asked = undefined;
    }, RETRY_MS);
  }
}
