"""A cloud for Ray's autoscaler that starts nodes on this machine, and has run out of GPUs."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalCloud(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if resources.get("GPU"):
            raise RuntimeError("no spot capacity")
        super().create_node_with_resources_and_labels(node_config, tags, count, resources, labels)
