"""Everything that needs a GPU, as one command that needs no network: `make test-gpu`. See docs/gpu.md."""
