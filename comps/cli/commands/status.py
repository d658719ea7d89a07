"""`vlmesh status`: the services of a running mesh."""

import json

from pydantic import ByteSize
from rich.console import Console
from rich.table import Table

from ...common.errors import VlmeshError, one_line
from ..client import Json, get
from ..settings import StatusSettings


def run(settings: StatusSettings) -> None:
    mesh = get(settings, "/v1/mesh")
    if settings.output == "json":
        print(json.dumps(mesh, indent=2))
    else:
        print_mesh(mesh)
        load = mesh["load"]
        print(
            f"{load['num_running']} running, {load['num_waiting']} waiting; "
            f"{load['num_used_blocks']} of {load['num_blocks']} KV blocks in use; "
            f"{load['cached_tokens']} of {load['prompt_tokens']} prompt tokens came from the cache"
        )
        for member in mesh["members"]:
            if "busy_share" in member:
                queue = f"{member['num_queued_images']} images queued, {member['num_queued_tiles']} tiles waiting"
                print(one_line(f"{member['role']} at {member['address']}: {member['busy_share']:.0%} busy; {queue}"))
    if not mesh["ready"]:
        raise VlmeshError(f"the mesh is not ready: {mesh['unavailable']}")


def format_size(num_bytes: int) -> str:
    return ByteSize(num_bytes).human_readable(separator=" ")


def print_mesh(mesh: Json) -> None:
    table = Table("service", "state", "pid", "address", "layers", "back end", "devices", "weights", "KV pool", box=None)
    for member in mesh["members"]:
        name, stage = member["role"], []
        if layers := member.get("layers"):
            name = f"{name} {member['index']}"
            sizes = (format_size(member["weight_bytes"]), format_size(member["kv_cache_bytes"]))
            stage = [f"{layers[0]}:{layers[1]}", member["backend"], ",".join(member["devices"]), *sizes]
        table.add_row(*map(one_line, (name, member["state"], member["pid"], member["address"], *stage)))
    store = mesh["store"] if mesh["store"] == "memory" else f"Redis at {mesh['store']}"
    print(one_line(f"{mesh['model']}: context {mesh['max_model_len']}, epoch {mesh['epoch']}, store {store}"))
    Console(markup=False, emoji=False, highlight=False, width=140).print(table)
    for member in mesh["members"]:
        for reason in member.get("fallbacks", ()):
            print(one_line(f"{member['role']} {member['index']} fell back: {reason}"))
    for adapter in mesh.get("adapters", ()):
        state = f"refused, since {adapter['unavailable']}" if adapter["unavailable"] else (adapter["digest"] or "")[:12]
        print(one_line(f"adapter {adapter['name']}: {state or 'its files differ between the stages'}"))
