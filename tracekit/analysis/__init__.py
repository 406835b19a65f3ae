"""Beyond one diagnosis: two runs side by side, and what a load needs of an engine."""
