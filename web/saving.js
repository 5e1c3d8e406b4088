// Fills in %date:…% and %Node.widget% in Save Conditioning's prefix, as Save Latent does.

import { app } from "../../scripts/app.js";
import { applyTextReplacements } from "../../scripts/utils.js";

app.registerExtension({
  name: "GlyphEncoder.Saving",

  nodeCreated(node) {
    if (node.comfyClass !== "GlyphSaveConditioning") return;
    const prefix = node.widgets.find(({ name }) => name === "filename_prefix");
    prefix.serializeValue = () => applyTextReplacements(app, prefix.value);
  },
});
