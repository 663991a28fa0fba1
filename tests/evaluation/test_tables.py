import json

from advmask.evaluation.tables import as_json


def test_json_keeps_names_as_they_are():
    report = {'a {"file"}\n  x': {"texts": 3, "b}": [0.123456, 1]}, "c": {"d": {}}}
    assert json.loads(as_json(report)) == report | {
        'a {"file"}\n  x': {"texts": 3, "b}": [0.1235, 1]}
    }
