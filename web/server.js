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

const questions = new WeakMap(); // by node, and then by its id in a run
let refreshes = 0;

/** A node's question: see `Question.ask`. */
export function ask(place, ...question) {
  if (!questions.has(place.node)) questions.set(place.node, {});
  return (questions.get(place.node)[place.id] ??= new Question()).ask(...question);
}

export function askAllAgain() {
  refreshes++;
}

/** A question that keeps changing. It is sent once it has stood still for a tick. */
class Question {
  seen; // at the last tick, as JSON
  asked; // what `answer` is, or will be, the answer to
  answer = {};
  answered; // the request that `answer` belongs to, as JSON

  /**
   * The latest answer, which `isOutdated` if it is to an earlier request, or `{unreachable: true}`.
   * A new `occasion` asks the same thing again.
   */
  ask(route, request, occasion) {
    const key = JSON.stringify([request, occasion, refreshes]);
    if (key === this.seen && key !== this.asked) this.send(route, request, key);
    this.seen = key;
    return { ...this.answer, isOutdated: JSON.stringify(request) !== this.answered };
  }

  async send(route, request, key) {
    this.asked = key;
    this.pending?.abort();
    const { signal } = (this.pending = new AbortController());
    const answer = await post(route, request, signal).catch(() => ({ unreachable: true }));
    if (signal.aborted) return;
    Object.assign(this, { answer, answered: JSON.stringify(request) });
    if (!answer.unreachable) return;
    setTimeout(() => {
      if (!signal.aborted) this.asked = undefined;
    }, RETRY_MS);
  }
}
