"""The export formats. To add one, define an `export.Format` in a new file of this folder, and list it here."""

# By the name that `--format` takes. Only the chosen one is imported, so that `--help` needs no torch.
FORMATS = {
    "transformers": "alibi_plugin.interop.formats.custom_code:CUSTOM_CODE",
    "bloom": "alibi_plugin.interop.formats.bloom:BLOOM",
    "gguf": "alibi_plugin.interop.formats.gguf:GGUF",
}
