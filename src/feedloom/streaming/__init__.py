"""`feedloom worker`: consumes events from Kafka and runs scheduled builds. Requires the `kafka` extra."""
