// The last run of each workflow tab. It is kept apart from the nodes, which undo and a change of
// tab replace, and which ComfyUI tells of a run whichever tab queued it.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { post } from "./server.js";

const NO_RUN = { outputs: {}, encodes: [] };

const lastRuns = new WeakMap(); // by tab
const waiting = new Map(); // the tab of each run that has not started, by the run's id
let queueing; // the tab in which Run was last pressed
let current; // the run that the server's messages are about

// A tab keeps its change tracker until it is closed, also when it is saved or renamed.
const activeTab = () => app.extensionManager.workflow.activeWorkflow?.changeTracker;

/** It names nodes as the server does: "7", or "3:7" inside subgraph node 3. */
export function lastRun() {
  return lastRuns.get(activeTab()) ?? NO_RUN;
}

/** Why the last run stopped at this node, until one of its inputs is changed or R is pressed. */
export function errorOf(place) {
  const { error, isBeforeRefresh } = lastRun();
  if (!error || error.node_id !== place.id || isBeforeRefresh) return undefined;
  const same = ([name, [then]]) => [undefined, then].includes(place.value(name));
  return Object.entries(error.current_inputs).every(same) ? error.exception_message.trim() : undefined;
}

/** After a refresh, a file may be another than the one that a run found fault with. */
export function forgetFaults() {
  for (const { changeTracker } of app.extensionManager.workflow.openWorkflows) {
    if (lastRuns.has(changeTracker)) lastRuns.get(changeTracker).isBeforeRefresh = true;
  }
}

export function watchRuns() {
  const on = (type, act) => api.addEventListener(type, ({ detail }) => act(detail));
  const during = (type, act) =>
    on(type, (detail) => detail.prompt_id === current?.id && act(current, detail));

  on("promptQueueing", () => (queueing = activeTab()));
  on("promptQueued", async () => {
    const tab = queueing;
    const { Pending } = await api.getQueue();
    for (const { id } of Pending) if (!waiting.has(id)) waiting.set(id, tab);
  });
  on("execution_start", ({ prompt_id: id }) => {
    const tab = waiting.get(id) ?? queueing;
    waiting.delete(id);
    current = tab && { id, outputs: {}, encodes: [], cached: [], asked: 0, answered: 0 };
    if (tab) lastRuns.set(tab, current);
  });
  during("execution_cached", (run, { nodes }) => (run.cached = nodes));
  during("executed", (run, { node, display_node, output }) => {
    run.outputs[display_node ?? node] = output;
  });
  during("execution_error", (run, error) => (run.error = error));
  // An encode is over when the next node starts, long before the picture is.
  on("executing", () => current && refresh(current));
  for (const end of ["success", "error", "interrupted"]) during(`execution_${end}`, refresh);
}

/** Fetches a run's encodes, with one request at a time. */
async function refresh(run) {
  if (run.asked++ > run.answered) return;
  while (run.answered < run.asked) {
    const asked = run.asked;
    try {
      run.loaders ??= await post("loaders", { run: run.id });
      const found = await post("encodes", { run: run.id });
      run.encodes = found.filter(({ node, earlier }) => !earlier || run.cached.includes(node));
    } catch {
      // The page says itself that it has lost the server.
    }
    run.answered = asked;
  }
}
