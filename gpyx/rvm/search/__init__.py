"""Which columns to keep, and their precisions, by the evidence."""
