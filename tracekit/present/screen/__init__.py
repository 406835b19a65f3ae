"""The one screen that the notebook and the report share.

Python lays it out and packs the trace's rows. The scripts follow the reader's picks through those rows, so a report
needs no kernel, and a notebook asks its kernel only for what is too large to send at once.
"""
