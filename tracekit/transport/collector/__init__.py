"""An OTLP receiver that writes a folder of span files, and acknowledges only what is on disk."""
