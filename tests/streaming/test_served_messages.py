import pytest

from feedloom import Item


@pytest.mark.parametrize("bad_count", [0, 1])
def test_served_message_is_neither_recorded_nor_a_dead_letter(kafka, topic, run_worker, engine, bad_count):
    engine.add_items([Item("a")])
    messages = [{"user": "bob", "item": "a", "type": kind} for kind in ["served", *["unknown"] * bad_count]]
    kafka.send_messages(topic, messages)
    with run_worker() as worker:
        kafka.wait_until_consumed(topic, topic)
    assert worker.metrics.registry.get_sample_value("feedloom_worker_dead_letters_total") == bad_count
    assert engine.export_user("bob")["events"] == []
    assert engine.feed("bob").ids == ["a"]
