"""Parameters that would change an answer and that are not ours, or not at that place.

They are those of OpenAI's two APIs, vLLM, SGLang, TGI, llama.cpp, Ollama, LM Studio, KoboldCpp, text-generation-webui,
TabbyAPI, OpenRouter, Anthropic, Gemini and transformers' `generate`. One that only tunes another, as `mirostat_tau`
does, changes nothing alone and is not listed.
"""

from .body import Unsupported, refused

_AS_PART = 'send a part {"type": "image_url", "image_url": {"url": ...}} in a message\'s content'
_AS_TOP_LEVEL = "give its parameters at the top level"
_TO_SYSTEM = 'use a message with the role "system"'

TOKEN_LIMITS = {"max_new_tokens", "max_output_tokens", "max_tokens_to_sample", "n_predict", "num_predict"}
"""Obeyed as max_tokens."""

SYNONYMS = {
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "stop_sequence": "stop",
    "stopping_strings": "stop",
    "rep_pen": "repetition_penalty",
    "repeat_penalty": "repetition_penalty",
    "typical": "typical_p",
    "typ_p": "typical_p",
    "random_seed": "seed",
    "sampler_seed": "seed",
    "sampling_seed": "seed",
    "num_return_sequences": "n",
    "min_new_tokens": "min_tokens",
}

PENALTY_WINDOWS = {
    "repeat_last_n": (-1,),
    "rep_pen_range": (-1,),
    "penalty_range": (-1,),
    "repetition_penalty_range": (-1, 0),
}
"""Refused beside a penalty, except at these values, which mean the whole sequence."""

_THINKING_OFF: dict[str, tuple[object, ...]] = {
    "reasoning_effort": ("none",),
    "reasoning": ("off", {"effort": "none"}, {"enabled": False}),
    "think": (False,),
    "thinking": (False, {"type": "disabled"}),
    "enable_thinking": (False,),
    "thinking_budget": (0,),
    "reasoning_budget": (0,),
}
"""On a route that has no thinking, these values change nothing."""

PICTURES: Unsupported = refused(
    "images image image_url image_urls image_data image_path image_base64 multimodal_data multi_modal_data", _AS_PART
)
_MEDIA = refused(
    "audio audios audio_data audio_path audio_url input_audio video videos video_data video_url "
    "file files attachments experimental_attachments documents",
    "",
    {},
)
TILING: Unsupported = refused(
    "min_pixels max_pixels resized_height resized_width min_dynamic_patch max_dynamic_patch media_resolution",
    "use mm_processor_kwargs or image_url.detail",
)

IN_PART: Unsupported = (
    refused("image images source inline_data inlineData file_data fileData image_embeds", _AS_PART)
    | refused("detail", "put it inside image_url", "auto")
    | {name: refusal for name, refusal in _MEDIA.items() if name not in ("file", "video_url")}
    | refused("pages dpi", "put it inside image_url or file")
    | refused("fps num_frames nframes", "use media_io_kwargs.video")
    | TILING
)
IN_MESSAGE: Unsupported = (
    PICTURES
    | _MEDIA
    | refused("parts text message", "use content")
    | refused("function_call", "use tool_calls", {}, {"name": "", "arguments": ""})
    | refused("tools functions", "give tools at the top level")
    | refused("prefix partial", "use continue_final_message", False)
)

IN_PROMPTS: Unsupported = (
    PICTURES
    | _MEDIA
    | TILING
    | refused("system system_prompt system_instruction systemInstruction instructions preamble memory", _TO_SYSTEM)
    | refused("contents chat_history history", "use messages")
    | refused("previous_response_id conversation cached_content cachedContent context", "send the whole conversation")
    | refused("chat_template template instruction_template_str", "the server takes --chat-template")
    | refused("chat_template_kwargs template_vars", "", {})
    | refused("prompt_embeds input_embeds", "", {})
    | refused("continue_ response_prefix", "use continue_final_message", False)
    | refused("continue_final_message", "use /v1/chat/completions", False)
    | refused("truncation_side")
    | refused("add_bos_token", "use add_special_tokens, with a prompt that is no chat", True)
    | refused("parse_special", "", True)
    | refused("functions", "use tools")
    | refused("lora lora_path lora_request adapter_id adapters", "give the adapter's name as model")
    | refused("extra_key", "use cache_salt")
    | refused("options parameters extra_body", _AS_TOP_LEVEL, {})
    | {name: ("", ({}, *off)) for name, off in _THINKING_OFF.items()}
    # These leave thinking to the model, as we do.
    | refused("enable_thinking", "", False, True)
    | refused("thinking_budget reasoning_budget", "", 0, -1)
)

_SAMPLERS = (
    refused(
        "min_length top_a mirostat mirostat_mode dynatemp_range xtc_probability "
        "dry_multiplier smoothing_factor epsilon_cutoff eta_cutoff penalty_alpha diversity_penalty "
        "no_repeat_ngram_size encoder_no_repeat_ngram_size n_indent",
        "",
        0,
    )
    | refused("best_of num_beams num_beam_groups length_penalty tfs tfs_z encoder_repetition_penalty", "", 1)
    | refused("guidance_scale cfg_scale", "", 1)
    | refused("top_n_sigma nsigma t_max_predict_ms", "", -1, 0)
    | refused("use_beam_search watermark token_healing dynamic_temperature temperature_last", "", False)
    | refused("thinking_token_budget", "", -1)
    | refused(
        "logits_processors custom_logit_processor repetition_detection samplers sampler_order top_h "
        "force_words_ids forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty dola_layers "
        "watermarking_config negative_prompt max_time"
    )
    | refused("bad_words bad_words_ids suppress_tokens begin_suppress_tokens sequence_bias", "use logit_bias")
    | refused("banned_strings banned_tokens custom_token_bans", "use logit_bias")
    | refused("ban_eos_token bypass_eos", "use ignore_eos, or logit_bias", False)
    | refused("generation_config generationConfig sampling_params generate_kwargs", _AS_TOP_LEVEL, {})
    | refused("max_length maxTokens maxOutputTokens max_gen_len", "use max_tokens")
    | refused("topP", "use top_p")
    | refused("topK", "use top_k")
    | refused("stopSequences stop_regex", "use stop")
    | refused("eos_token_id", "use stop_token_ids")
    | refused("candidate_count candidateCount n_cmpl", "use n", 1)
)
_FORMS = (
    refused(
        "json_schema schema response_schema responseSchema response_json_schema output_format output_config",
        "use response_format",
    )
    | refused("format", "use response_format", "text")
    | refused("text", "use response_format", {}, {"format": {"type": "text"}})
    | refused("response_mime_type responseMimeType", "use response_format", "text/plain")
    | refused("regex regex_pattern", "use structured_outputs.regex")
    | refused("guided_decoding grammar grammar_string guided_grammar ebnf structural_tag", "use structured_outputs")
    | refused("guided_whitespace_pattern")
    | refused("function_call", "use tool_choice", "none", "auto")
    | refused("tool_config toolConfig", "use tool_choice")
    | refused("max_tool_calls", "use parallel_tool_calls")
    | refused("web_search_options search_parameters plugins mcp_servers integrations")
    | refused("modalities", "", ["text"])
    | refused("verbosity", "", "medium")
)
_ANSWERS = (
    refused("n_probs top_n_tokens top_logprobs_num", "use logprobs", 0)
    | refused("return_logprob post_sampling_probs decoder_input_details", "use logprobs", False)
    | refused("return_full_text", "use echo in /v1/completions", False)
    | refused("include_stop_str_in_output no_stop_trim return_hidden_states", "", False)
)
IN_GENERATION: Unsupported = (
    IN_PROMPTS
    | _SAMPLERS
    | _FORMS
    | _ANSWERS
    | refused("suffix input_prefix input_suffix input_extra")
    | refused("truncate", "", False)
)


def _with_template(unsupported: Unsupported) -> Unsupported:
    """Less what the routes that render a chat obey."""
    obeyed = {"chat_template_kwargs", "continue_final_message", "thinking_token_budget", *_THINKING_OFF}
    return {name: refusal for name, refusal in unsupported.items() if name not in obeyed}


IN_CHAT: Unsupported = (
    _with_template(IN_GENERATION)
    | refused("prompt input inputs input_ids", "use messages")
    | refused("echo add_special_tokens raw", "use /v1/completions", False)
)
IN_PLAIN_CHAT: Unsupported = (
    IN_CHAT
    | refused("n", "use /v1/chat/completions", 1)
    | refused("prompt_logprobs", "use /v1/chat/completions")
    | refused("continue_final_message", "use /v1/chat/completions", False)
    | refused("add_generation_prompt", "use /v1/chat/completions", True)
)
"""In the dialects that give one answer to a chat, and have no place for these."""

IN_COMPLETION: Unsupported = (
    IN_GENERATION
    | refused("input inputs input_ids", "use prompt")
    | refused("messages tools", "use /v1/chat/completions")
    | refused("tool_choice", "use /v1/chat/completions", "none", "auto")
    | refused("top_logprobs", "use logprobs", 0)
    | refused("raw", "use /v1/chat/completions", True)
)
IN_EMBEDDING: Unsupported = (
    IN_PROMPTS
    | refused("prompt inputs content text texts", "use input")
    | refused("instruction prompt_name input_type task task_type taskType", "write the model's instruction into input")
    | refused("output_dimension output_dimensionality outputDimensionality truncate_dim", "use dimensions")
    | refused("pooling_type", "use pooling")
    | refused("normalize normalized normalize_embeddings use_activation", "", True)
    | refused("embd_normalize", "", 2)
    | refused("embed_dtype output_dtype embedding_type precision", "", "float32", "float")
    | refused("embedding_types", "", ["float"])
    | refused("endianness", "", "native", "little")
    | refused("late_chunking", "", False)
    | refused("tools")
)
IN_TOKENIZE: Unsupported = (
    _with_template(IN_PROMPTS)
    | refused("content input inputs text", "use prompt")
    | refused("add_special", "use add_special_tokens", True)
    | refused("with_pieces return_token_strs", "use /detokenize", False)
)
IN_DETOKENIZE: Unsupported = refused("skip_special_tokens clean_up_tokenization_spaces", "", False)
