import asyncio
import contextlib
import shutil

import pytest


@pytest.fixture(scope="session")
def qwen_preprocessor(checkpoints, tmp_path_factory):
    """With Qwen3's template, which shows the reasoning, calls and results of a history."""
    import transformers
    from chats import TEMPLATES
    from tiny import config_for

    from batonserve.router.text.preprocessor import Preprocessor

    folder = shutil.copytree(checkpoints.chatty(), tmp_path_factory.mktemp("responses") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATES["qwen3"].read_text()
    tokenizer.save_pretrained(folder)
    return Preprocessor(config_for(folder, served_model_name="tiny", reasoning_parser="qwen3"))


@pytest.fixture
def scripted(qwen_preprocessor):
    """Runs a scenario with an ingress for each group of changed settings. They share one registry."""
    from scripted_ingress import ScriptedIngress

    from batonserve.router.registry.memory_registry import MemoryRegistry

    async def serve(scenario, changes, registry, preprocessor):
        async with contextlib.AsyncExitStack() as ending:
            ingresses = []
            for changed in changes or [{}]:
                settings = preprocessor.engine_config.settings.model_copy(update=changed)
                ingresses.append(ScriptedIngress(preprocessor, settings, registry))
                ending.callback(ingresses[-1].dispatcher.close)
            await scenario(*ingresses)

    def run(scenario, *changes, registry=None, preprocessor=qwen_preprocessor):
        asyncio.run(serve(scenario, changes, registry or MemoryRegistry(600), preprocessor))

    return run
