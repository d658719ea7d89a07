"""When `lora_request` starts the mesh again."""

from types import SimpleNamespace

from support.adapters import random_adapter
from vlmesh.offline.adapters import LoRARequest, MeshKeeper


def test_a_folder_that_was_saved_again_is_loaded_again(tmp_path, tiny_text):
    starts, modules = [], {"a": str(random_adapter(tmp_path, tiny_text))}
    keeper = MeshKeeper(
        SimpleNamespace(settings=SimpleNamespace(lora_modules=modules), is_closed=False, restart=starts.append)
    )

    def starts_after_a_call():
        with keeper.lend([LoRARequest("a", 1, tmp_path), None]):
            return starts

    assert starts_after_a_call() == []
    random_adapter(tmp_path, tiny_text, rank=8)
    assert starts_after_a_call() == [modules]
    assert starts_after_a_call() == [modules]
