"""The diagnosis of metrics and logs. It has the causes of spans, and charges them intervals instead of requests."""
