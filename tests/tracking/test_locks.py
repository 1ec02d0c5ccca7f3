"""The lock that works through a registered model's tags, as on a server."""

import time
from concurrent.futures import ThreadPoolExecutor

from mtl_core.tracking.locks import lock_with_tags


def test_tag_lock_excludes_concurrent_holders(client):
    client.create_registered_model("shop", description="0")

    def increment_counter(_):
        with lock_with_tags(client, "shop"):
            count = int(client.get_registered_model("shop").description)
            time.sleep(0.05)
            client.update_registered_model("shop", str(count + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(4)))
    model = client.get_registered_model("shop")
    assert (model.description, model.tags) == ("4", {})


def test_tag_lock_of_killed_process_expires(client):
    client.create_registered_model("shop", {"mtl.alias_lock.killed": "held"})
    start_time = time.monotonic()
    with lock_with_tags(client, "shop", lease_duration=0.3):
        assert time.monotonic() - start_time >= 0.3
    assert client.get_registered_model("shop").tags == {}
