"""The mapped weights inside ComfyUI's modules, and the LoRAs over them."""
