"""Names the causes of a slow run and the requests behind them. See docs/diagnosis.md."""
