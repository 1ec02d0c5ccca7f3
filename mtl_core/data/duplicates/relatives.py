"""Deciding which matches with an earlier run's images make a new image dependent on them."""

from collections import Counter
from collections.abc import Mapping

from mtl_core.data.duplicates.clustering import MAX_DUPLICATE_CLUSTER_SIZE
from mtl_core.data.duplicates.missing_files import ClusterIds


def assign_relation_ids(
    clusters: Mapping[str, ClusterIds], split_by_digest: Mapping[str, str]
) -> dict[str, int]:
    """Return an ID for each digest in `clusters`, which it shares with its duplicates and near-duplicates.

    Under a fixed camera most images are near-duplicates, and `--group` says what is independent instead. So
    if the earlier splits in `split_by_digest` divide such a cluster, only its duplicates share an ID.
    """
    members = [
        (cluster.near_duplicate_id, split_by_digest[digest])
        for digest, cluster in clusters.items()
        if digest in split_by_digest
    ]
    sizes = Counter(cluster_id for cluster_id, _ in members)
    split_counts = Counter(cluster_id for cluster_id, _ in set(members))
    min_size = max(len(members) / 2, MAX_DUPLICATE_CLUSTER_SIZE)
    divided_ids = {
        cluster_id for cluster_id, size in sizes.items() if size > min_size and split_counts[cluster_id] > 1
    }
    # The negative range keeps the two kinds of ID distinct.
    return {
        digest: ~cluster.duplicate_id if cluster.near_duplicate_id in divided_ids else cluster.near_duplicate_id
        for digest, cluster in clusters.items()
    }
