// Gives Glyph Prompts From Table a file by a button or by a drop, as Load Image has it.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { say } from "./words.js";

// Those of corpus/formats.py.
const SUFFIXES = ".csv,.tsv,.tab,.psv,.jsonl,.ndjson,.json,.xlsx,.xlsm,.parquet,.txt,.md";

/** ComfyUI's route for pictures stores any file, and numbers it if another has its name. */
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
      summary: `${file.name} was not uploaded`,
      detail: `${error.message}. Copy it into ComfyUI's input folder, and press R.`,
    });
  }
}

function choose(node) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: SUFFIXES });
  input.onchange = () => input.files[0] && upload(node, input.files[0]);
  input.click();
}

function isTable({ name }) {
  return SUFFIXES.split(",").some((suffix) => name.toLowerCase().endsWith(suffix));
}

app.registerExtension({
  name: "GlyphEncoder.TableUpload",

  nodeCreated(node) {
    if (node.comfyClass !== "GlyphPromptsFromTable") return;
    const button = node.addWidget("button", "upload", null, () => choose(node), { serialize: false });
    button.serialize = false; // The option keeps it out of a run, and this out of the workflow.
    button.label = say("upload");
    node.onDragOver = (event) => [...(event.dataTransfer?.items ?? [])].some(({ kind }) => kind === "file");
    node.onDragDrop = async (event) => {
      const file = [...(event.dataTransfer?.files ?? [])].find(isTable);
      if (file) await upload(node, file);
      return Boolean(file);
    };
  },
});
