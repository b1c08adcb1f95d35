"""The two rules for files: trust nothing that is read, and lose nothing by writing."""
