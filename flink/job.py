"""A Flink job that forwards JSON events from Kafka to `feedloom serve`.

It runs in PyFlink's environment and does not import feedloom: the server validates and records each event.
The server's API key, if any, is read from $FEEDLOOM_API_KEY, both at submission and on the task managers.
"""

import json
import os
import re
import sys
import time
from argparse import ArgumentParser
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

# A batch is flushed at MAX_BATCH_SIZE messages, after LINGER_MS, and before every checkpoint.
MAX_BATCH_SIZE = 2000
LINGER_MS = 100
RETRY_TIMEOUT_SECONDS = 60.0  # after this, the job fails and restarts from its checkpoint
DEAD_LETTER_RETENTION_MS = 30 * 86_400_000
MAX_HEADER_BYTES = 1 << 16  # for all of a dead letter's original headers
HEADER_OVERHEAD_BYTES = 8  # an upper bound on the two length prefixes
CONNECTOR_JAR = Path(__file__).resolve().parent / "build" / "flink-sql-connector-kafka.jar"
SHADED_PACKAGE_PREFIX = "org.apache.flink.kafka.shaded."
RESERVED_PROPERTIES = {"bootstrap.servers", "group.id", "enable.auto.commit", "acks"}
CLASS_PROPERTY_SUFFIXES = (".class", ".classes", ".reporters", ".strategy")

# Flink flushes a vectorised UDF's batch before it takes a checkpoint. So no offset is committed before the server has
# recorded its event, and the job needs no state. LEAST keeps the timestamp within pandas' range; the server rejects
# the clamped value too.
DELIVERY_SQL = """
SELECT *, deliver_messages(`value`, LEAST(`timestamp`, TO_TIMESTAMP_LTZ(9000000000000, 3))) AS reason FROM events
"""
# The key and value are truncated so that the record stays under the brokers' size limit with the added headers.
# Brokers reject a future timestamp.
DEAD_LETTER_SQL = """
INSERT INTO dead_letters
SELECT CAST(`key` AS VARBINARY(4096)), CAST(`value` AS VARBINARY(65536)),
       IF(`timestamp` BETWEEN TO_TIMESTAMP_LTZ(1, 3) AND CURRENT_TIMESTAMP, `timestamp`, CURRENT_TIMESTAMP),
       build_headers(headers, reason, CONCAT_WS('/', topic, CAST(`partition` AS STRING), CAST(`offset` AS STRING)))
FROM delivered WHERE reason IS NOT NULL
"""


class JobError(Exception):
    """A server, broker or configuration failure, as opposed to an invalid message."""


def deliver_messages(server_url, values, timestamps_ms):
    """Post the Kafka record `values` as events. Returns, for each, None or the reason why it is invalid."""
    reasons = [None] * len(values)
    indexed_events = []
    for index, (value, timestamp_ms) in enumerate(zip(values, timestamps_ms, strict=True)):
        try:
            event = json.loads(bytes(value or b"").decode())
            if not isinstance(event, dict):
                reasons[index] = "the message is not a JSON object"
                continue
            if event.get("time") is None:  # the default time must be the same for each redelivery
                event["time"] = timestamp_ms / 1000
            indexed_events.append((index, json.dumps(event)))
        except (ValueError, RecursionError) as error:
            reasons[index] = f"the message is not JSON: {error}"
    pending_batches = [indexed_events]
    while pending_batches:
        batch = pending_batches.pop()
        if not batch:
            continue
        rejection = post_events(server_url, [text for _, text in batch], RETRY_TIMEOUT_SECONDS)
        if rejection is None:
            continue
        position = 0 if len(batch) == 1 else rejection.get("record")
        if position is not None:
            index, _ = batch.pop(position)
            reasons[index] = re.sub(r"^(events)?\[\d+\][. ]?", "", rejection["message"])
        middle = len(batch) // 2  # bisect, or a batch with many invalid events would take quadratic time
        pending_batches += [batch[middle:], batch[:middle]]
    return reasons


def post_events(server_url, events, timeout_seconds):
    """Post JSON-encoded `events`. Returns None on success, or the server's validation error, with nothing written.

    Any other failure is retried for `timeout_seconds`, and then raises JobError.
    """
    url = urlsplit(server_url)
    headers = {"Content-Type": "application/json"}
    if api_keys := os.environ.get("FEEDLOOM_API_KEY", "").split():
        headers["Authorization"] = f"Bearer {api_keys[0]}"
    connection_class = HTTPSConnection if url.scheme == "https" else HTTPConnection
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            with closing(connection_class(url.netloc, timeout=30)) as connection:
                connection.request("POST", f"{url.path.rstrip('/')}/v1/events", f"[{','.join(events)}]", headers)
                response = connection.getresponse()
                body = response.read()
            last_error = f"HTTP status {response.status}: {body[:300].decode(errors='replace')}"
            if response.status == 413:  # possibly from a proxy, so the body may not be JSON
                return {"message": "the message is too large"}
            payload = json.loads(body)
            if response.status == 200 and payload == {"ok": True}:
                return None
            if payload["error"]["code"] in ("invalid_input", "invalid_json"):
                return payload["error"]
        except (OSError, HTTPException) as error:
            last_error = str(error)
        except (ValueError, LookupError, TypeError):  # the response is not from feedloom
            pass
        if time.monotonic() >= deadline:
            raise JobError(f"cannot post events to {server_url}: {last_error}")
        time.sleep(0.5)


def build_dead_letter_headers(original_headers, reason, source):
    """Return the original headers that fit in MAX_HEADER_BYTES, with the reason and the source added."""
    headers = {}
    remaining_bytes = MAX_HEADER_BYTES
    for name, value in (original_headers or {}).items():
        size = len(name.encode()) + len(value or b"") + HEADER_OVERHEAD_BYTES
        if size <= remaining_bytes:
            headers[name] = value
            remaining_bytes -= size
    return headers | {"feedloom.reason": reason.encode(), "feedloom.source": source.encode()}


def shade_class_names(properties):
    """Return `properties` with Kafka's class names replaced by those that the connector's jar relocates them to."""
    shaded = {}
    for name, value in properties.items():
        if name == "sasl.jaas.config":  # only the login module, which comes first; a password may follow
            value = re.sub(r"^\s*(?=org\.apache\.kafka\.)", SHADED_PACKAGE_PREFIX, value)
        elif name.endswith(CLASS_PROPERTY_SUFFIXES):
            value = re.sub(r"(?<![\w.])(?=org\.apache\.kafka\.)", SHADED_PACKAGE_PREFIX, value)
        shaded[name] = value
    return shaded


def format_java_exception(exception, jaas_config):
    """Return a Java exception and its chain of causes as one line, without quoting any token of `jaas_config`."""
    descriptions = []
    while exception is not None and len(descriptions) < 10:  # a chain of causes can be cyclic
        descriptions.append(exception.toString())
        exception = exception.getCause()
    text = "; caused by ".join(descriptions)
    return re.sub(r"'([^']+)'", lambda match: "'[redacted]'" if match[1] in jaas_config else match[0], text)


def prepare_kafka(args):
    """Check the event topic, create the dead-letter topic if it is missing, and return the client properties.

    Raises JobError. Without this check, Flink would restart the job indefinitely.
    """
    from py4j.protocol import Py4JJavaError
    from pyflink.java_gateway import get_gateway

    jvm = get_gateway().jvm
    admin_package = jvm.org.apache.flink.kafka.shaded.org.apache.kafka.clients.admin
    java_properties = jvm.java.util.Properties()
    properties = {}
    try:
        if args.kafka_config:
            path = jvm.java.io.File(args.kafka_config).toPath()
            with closing(jvm.java.nio.file.Files.newBufferedReader(path)) as reader:
                java_properties.load(reader)
        if reserved_names := RESERVED_PROPERTIES.intersection(java_properties):
            raise JobError(f"the Kafka property {min(reserved_names)} is reserved: the job sets it")
        properties = shade_class_names(dict(java_properties)) | {"bootstrap.servers": args.kafka}
        for name, value in properties.items():
            java_properties[name] = value
        with closing(admin_package.AdminClient.create(java_properties)) as admin:
            topics = set(admin.listTopics().names().get())
            if args.topic not in topics:
                raise JobError(f"Kafka has no topic {args.topic!r} that this client can access")
            if args.dead_letters not in topics:
                partition_count = jvm.java.util.Optional.of(1)
                replication_factor = jvm.java.util.Optional.empty()
                topic = admin_package.NewTopic(args.dead_letters, partition_count, replication_factor)
                admin.createTopics([topic.configs({"retention.ms": str(DEAD_LETTER_RETENTION_MS)})]).all().get()
    except Py4JJavaError as error:
        description = format_java_exception(error.java_exception, properties.get("sasl.jaas.config", ""))
        raise JobError(f"cannot use Kafka: {description}") from None
    return properties


def create_kafka_table(table_environment, name, topic, metadata_columns, properties):
    """Register `topic` as a table with the columns key, value, timestamp, headers and `metadata_columns`."""
    from pyflink.table import Schema, TableDescriptor

    schema = Schema.new_builder().column("key", "BYTES").column("value", "BYTES")
    column_types = {"timestamp": "TIMESTAMP_LTZ(3)", "headers": "MAP<STRING, BYTES>", **metadata_columns}
    for column, column_type in column_types.items():
        schema.column_by_metadata(column, column_type)
    options = {
        "topic": topic,
        "key.format": "raw",
        "key.fields": "key",
        "value.format": "raw",
        "value.fields-include": "EXCEPT_KEY",
        **{f"properties.{key}": value for key, value in properties.items()},
    }
    descriptor = TableDescriptor.for_connector("kafka").schema(schema.build())
    for option, value in options.items():
        descriptor.option(option, value)
    table_environment.create_temporary_table(name, descriptor.build())


def register_functions(table_environment, server_url):
    """Register the UDFs that DELIVERY_SQL and DEAD_LETTER_SQL call."""
    import pandas as pd
    from pyflink.table.udf import udf

    def deliver_series(values, timestamps):
        timestamps_ms = timestamps.to_numpy("datetime64[ms]").astype("int64").tolist()
        return pd.Series(deliver_messages(server_url, values.tolist(), timestamps_ms), dtype=object)

    delivery_udf = udf(deliver_series, result_type="STRING", func_type="pandas", deterministic=False)
    table_environment.create_temporary_function("deliver_messages", delivery_udf)
    header_udf = udf(build_dead_letter_headers, result_type="MAP<STRING, BYTES>")
    table_environment.create_temporary_function("build_headers", header_udf)


def submit_job(args):
    """Submit the job. On a local mini-cluster, block until it ends."""
    from pyflink.datastream import StreamExecutionEnvironment
    from pyflink.table import StreamTableEnvironment

    stream_environment = StreamExecutionEnvironment.get_execution_environment()
    if CONNECTOR_JAR.exists():  # otherwise the cluster must provide it
        stream_environment.add_jars(CONNECTOR_JAR.as_uri())
    if args.parallelism:
        stream_environment.set_parallelism(args.parallelism)
    stream_environment.enable_checkpointing(round(args.checkpoint_every * 1000))
    table_environment = StreamTableEnvironment.create(stream_environment)
    flink_options = {
        "pipeline.name": f"feedloom {args.topic}",
        "table.local-time-zone": "UTC",
        "python.fn-execution.arrow.batch.size": MAX_BATCH_SIZE,
        "python.fn-execution.bundle.size": 5 * MAX_BATCH_SIZE,
        "python.fn-execution.bundle.time": LINGER_MS,
    }
    for name, value in flink_options.items():
        table_environment.get_config().set(name, str(value))

    properties = prepare_kafka(args)
    consumer_defaults = {"group.id": args.group, "auto.offset.reset": "earliest", "isolation.level": "read_committed"}
    source_columns = {"topic": "STRING", "partition": "INT", "offset": "BIGINT"}
    create_kafka_table(table_environment, "events", args.topic, source_columns, consumer_defaults | properties)
    create_kafka_table(table_environment, "dead_letters", args.dead_letters, {}, properties)
    register_functions(table_environment, args.server)
    # Converting to a DataStream stops the planner from calling the UDF twice, for the filter and for the projection.
    delivered = table_environment.to_data_stream(table_environment.sql_query(DELIVERY_SQL))
    table_environment.create_temporary_view("delivered", delivered)
    job = table_environment.execute_sql(DEAD_LETTER_SQL)
    print(f"Consuming topic {args.topic} in consumer group {args.group}.", flush=True)
    if table_environment.get_config().get("execution.target", "local") == "local":
        job.wait()


def main():
    parser = ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--server", required=True, metavar="URL", help="the base URL of `feedloom serve`")
    parser.add_argument("--kafka", required=True, metavar="HOST:PORT", help="bootstrap brokers, separated by commas")
    parser.add_argument("--topic", required=True, metavar="NAME", help="the topic of JSON events")
    parser.add_argument(
        "--group", default="feedloom-flink", metavar="NAME", help="the consumer group (default: feedloom-flink)"
    )
    parser.add_argument("--dead-letters", metavar="NAME", help="the topic for invalid messages (default: TOPIC.dead)")
    parser.add_argument("--kafka-config", metavar="FILE", help="properties of Kafka's Java client, as for TLS and SASL")
    parser.add_argument("--checkpoint-every", type=float, default=5.0, metavar="SECONDS", help="(default: 5)")
    parser.add_argument("--parallelism", type=int, metavar="N", help="(default: the cluster's, or one per core)")
    args = parser.parse_args()
    args.dead_letters = args.dead_letters or f"{args.topic}.dead"
    if not re.fullmatch(r"https?://[^/@\s]+(/[!-~]*)?", args.server):
        parser.error("--server takes a URL such as http://127.0.0.1:8000")
    if args.topic == args.dead_letters:
        parser.error(f"--dead-letters and --topic are both {args.topic!r}, so an invalid message would loop")
    if not 0.01 <= args.checkpoint_every <= 86400:
        parser.error("--checkpoint-every must be between 0.01 and 86400 seconds")
    try:
        post_events(args.server, [], timeout_seconds=0)
        submit_job(args)
    except JobError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
