"""A value is the same in a span file as on the wire."""

import json
import math

import pytest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue

from instrumented_engine.telemetry.otlp_json import encode_line
from instrumented_engine.telemetry.otlp_values import PROTOBUF_NAMES, ValueEncoder
from tracekit.formats.otlp import request_from_json


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, {"intValue": "0"}),
        (False, {"boolValue": False}),
        (1.0, {"doubleValue": 1.0}),
        (-math.inf, {"doubleValue": "-Infinity"}),
        ("", {"stringValue": ""}),
        ('é"\ud800', {"stringValue": 'é"?'}),
        (None, {"stringValue": "None"}),
        ([], {"arrayValue": {"values": []}}),
        ((1, True), {"arrayValue": {"values": [{"intValue": "1"}, {"boolValue": True}]}}),
    ],
    ids=ascii,
)
def test_the_json_writers_short_cuts_agree_with_the_encoder(value, expected):
    line = encode_line({"k": value}, [])
    assert json.loads(line)["resourceSpans"][0]["resource"]["attributes"] == [{"key": "k", "value": expected}]
    (from_file,) = request_from_json(line).resource_spans[0].resource.attributes
    assert from_file == KeyValue(key="k", value=ValueEncoder(PROTOBUF_NAMES).value(value))
