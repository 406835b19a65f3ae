"""What the screen reads. steps.sql, overlap.sql and client.sql give each method of the ledger the same three views."""
