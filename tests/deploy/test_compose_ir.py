"""A text model that optimum-intel exported, served by its hub name."""

from support.ir_export import smollm2_int8

MODEL = "org/SmolLM2-135M-Instruct-int8-ov"


def test_an_int8_ir_answers_a_chat(new_project, hub):
    hub.add(MODEL, smollm2_int8())
    with new_project(MODEL=MODEL, ENCODERS="0") as project:
        api = project.up().wait_until_whole(5)
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = api.openai.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=24)
        assert "Paris" in reply.choices[0].message.content
        assert len(project.stages()) == 2
        assert hub.downloads(MODEL).count("openvino_model.bin") == 1
