"""The ledger of a run that only its client recorded. docs/load-tests.md gives the method."""
