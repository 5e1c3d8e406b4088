// Gives Glyph Prompts From Table a file by a button or by a drop, as Load Image has it.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { say } from "./words.js";

const NODE = "GlyphPromptsFromTable";
// Those of corpus/formats.py.
const SUFFIXES = ".csv,.tsv,.tab,.psv,.jsonl,.ndjson,.json,.xlsx,.xlsm,.parquet,.txt,.md";
const OTHER_SHEETS = [".xls", ".xlsb", ".ods", ".numbers"]; // The panel says how to convert these.

/** ComfyUI's route for images stores any file, and numbers it if another has its name. */
async function upload(node, file) {
  const body = new FormData();
  body.append("image", file);
  try {
    const response = await api.fetchApi("/upload/image", { method: "POST", body });
    if (!response.ok) throw Error(`${response.status} ${response.statusText}`);
    const { name } = await response.json();
    const widget = node.widgets.find((each) => each.name === "file");
    if (!widget.options.values.includes(name)) widget.options.values.push(name);
    app.canvas.emitBeforeChange();
    widget.value = name;
    widget.callback?.(name);
    app.canvas.emitAfterChange();
    node.setDirtyCanvas(true);
  } catch (error) {
    app.extensionManager.toast.add({
      severity: "error",
      summary: say("not_uploaded", { name: file.name }),
      detail: say("upload_by_hand", { error: error.message }),
    });
  }
}

function choose(node) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: SUFFIXES });
  input.onchange = () => input.files[0] && upload(node, input.files[0]);
  input.click();
}

function sheetIn({ dataTransfer }) {
  const suffixes = [...SUFFIXES.split(","), ...OTHER_SHEETS];
  const isSheet = ({ name }) => suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));
  return [...(dataTransfer?.files ?? [])].find(isSheet);
}

/** The node whose text box or panel an element is in. The canvas never hears of a drop on those. */
function tableAround(element) {
  const id = element.closest?.(".lg-node")?.dataset.nodeId;
  const isAround = (widget) => widget.element?.contains(element);
  const holds = (node) => String(node.id) === id || node.widgets.some(isAround);
  return app.canvas.graph?.nodes.find((node) => node.comfyClass === NODE && holds(node));
}

function onDrop(event) {
  const [node, file] = [tableAround(event.target), sheetIn(event)];
  if (!node || !file) return;
  event.preventDefault();
  event.stopPropagation();
  upload(node, file);
}

const hasFiles = ({ dataTransfer }) => [...(dataTransfer?.items ?? [])].some(({ kind }) => kind === "file");

app.registerExtension({
  name: "GlyphEncoder.TableUpload",

  setup() {
    const allow = (event) => hasFiles(event) && tableAround(event.target) && event.preventDefault();
    addEventListener("dragover", allow, { capture: true });
    addEventListener("drop", onDrop, { capture: true });
  },

  nodeCreated(node) {
    if (node.comfyClass !== NODE) return;
    const button = node.addWidget("button", "upload", null, () => choose(node), { serialize: false });
    button.serialize = false; // The option keeps it out of a run, and this out of the workflow.
    button.label = say("upload");
    // The panel stays last, whichever script came first.
    const panel = node.widgets.findIndex(({ name }) => name === "glyph_preview");
    if (panel >= 0) node.widgets.push(...node.widgets.splice(panel, 1));
    node.onDragOver = hasFiles;
    node.onDragDrop = async (event) => {
      const file = sheetIn(event);
      if (file) await upload(node, file);
      return Boolean(file);
    };
  },
});
