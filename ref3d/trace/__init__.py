"""A record of what every rank did, in Chrome's trace-event format. docs/tracing.md describes it."""
