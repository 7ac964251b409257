"""A real Prometheus on loopback."""

import shutil
from contextlib import asynccontextmanager

import aiohttp
import yaml

from gpudeck.sandbox.processes import Process, free_ports
from tests.requirements import require
from tests.waiting import eventually


def require_prometheus():
    require(shutil.which("prometheus") and shutil.which("promtool"), "it needs Prometheus")


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    async def query(self, expression):
        """Each series' labels and value."""
        url = f"{self.url}/api/v1/query"
        try:
            async with aiohttp.request("GET", url, params={"query": expression}) as answer:
                assert answer.status == 200, await answer.text()
                results = (await answer.json())["data"]["result"]
        except aiohttp.ClientError as error:
            raise AssertionError(error) from None
        return [(each["metric"], float(each["value"][1])) for each in results]


@asynccontextmanager
async def prometheus(folder, *targets, rules=()):
    """`targets` are URLs. Its data is in `folder / "data"`."""
    require_prometheus()
    addresses = [each.rpartition("/")[2] for each in targets]
    config = {
        "global": {"scrape_interval": "500ms"},
        "rule_files": list(map(str, rules)),
        "scrape_configs": [{"job_name": "gpudeck", "static_configs": [{"targets": addresses}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (port,) = free_ports(1)
    command = [
        "prometheus",
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    process, server = Process("prometheus", command, logs=folder), Prometheus(port)
    process.start()
    try:
        await eventually(lambda: server.query("vector(1)"))
        yield server
    finally:
        await process.stop()
