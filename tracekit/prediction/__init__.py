"""What-if: a trace's own load and step costs, through the engine's own scheduler. See docs/whatif.md."""
