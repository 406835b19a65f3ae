"""The phases of the ledger, in the order in which they are shown. docs/ledger.md defines them."""

PHASES = (
    "frontend",
    "queue",
    "prefill",
    "prefill_wait",
    "decode",
    "interference",
    "preempted",
    "recompute",
    "kv_transfer",
    "host",
    "delivery",
    "unexplained",
)
