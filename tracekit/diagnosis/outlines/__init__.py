"""The diagnosis of other engines' own spans, which give a request's moments but not its steps."""
