"""A conversation becomes token ids, by the model's own template."""

import dataclasses

from msgspec import structs

from ...schemas.bodies.conversation import ToolFields
from ...schemas.reply_options import ReplyOptions
from ...text.constraints.enforcement import SchemaEnforcer
from ...text.prompts.conversation import chat_text, model_profile, text_of
from ...text.prompts.images import (
    ImageFile,
    check_image_limits,
    expand_image_tokens,
    load_image,
    locate_images,
)
from ...text.replies.plan import plan_reply, reply_start
from ...text.replies.profile import TemplateProfile
from ..rendering import Rendered, Renderer
from ..tools import header_names
from .messages import Conversation
from .request import ChatRequest
from .settings import chat_settings


def prompt_text(
    renderer: Renderer, conversation: Conversation, fields: ToolFields
) -> tuple[str, TemplateProfile, list[ImageFile]]:
    model, flags = renderer.model, renderer.flags
    profile = model_profile(model, flags.reasoning_parser, flags.tool_call_parser)
    tools = None if fields.tool_choice == "none" else fields.tools
    vision = model.vision if conversation.images and not renderer.relays_images else None
    text = chat_text(model, conversation.messages, fields, tools, profile, with_images=bool(vision))
    if vision is None:
        return text, profile, []
    image_files = _image_files(renderer, conversation)
    return expand_image_tokens(vision, text, image_files), profile, image_files


def _image_files(renderer: Renderer, conversation: Conversation) -> list[ImageFile]:
    """Reads a conversation's images, and blocks while any is fetched."""
    check_image_limits("messages", count := len(conversation.images))
    image_files = []
    for place, part in conversation.images.items():
        url = part.image.get("url")
        image_files.append(
            load_image(f"{place}.image_url", url, renderer.flags.allowed_media_domains)
        )
        check_image_limits(
            "messages", count, sum(len(image_file.data) for image_file in image_files)
        )
    return image_files


def render_prompt(renderer: Renderer, request: ChatRequest, conversation: Conversation) -> Rendered:
    model = renderer.model
    text, profile, image_files = prompt_text(renderer, conversation, request)
    # Schemas can take seconds to compile, so a prompt that is too long is refused first.
    settings = chat_settings(model, request)
    add_special = bool(request.add_special_tokens)
    prompt, _ = renderer.prompt(request, "messages", text, add_special, settings)
    images = (
        locate_images(model.vision, "messages", prompt, image_files)
        if model.vision and image_files
        else None
    )
    answer = (enforcer := SchemaEnforcer(model)).constraint(request)
    prefill = text_of(request.messages[-1]) if request.continue_final_message else None
    thoughts = profile.thoughts
    # Where a reply is made of messages, its calls cannot be found without reading those.
    must_read = bool(request.tools and thoughts and thoughts.lead)
    is_apart = renderer.flags.reasoning_parser != "none" or must_read
    start = reply_start(thoughts if is_apart else None, text, prefill)
    plan = plan_reply(enforcer, profile, start, request, answer)
    settings = dataclasses.replace(
        settings,
        constraint=plan.constraint,
        keeps_special_tokens=bool(plan.marker_token_ids),
        reading=plan.reading,
    )
    options = ReplyOptions(
        tools=plan.tools,
        reading=plan.reading,
        marker_token_ids=() if request.skip_special_tokens is False else plan.marker_token_ids,
        hides_thoughts=request.include_reasoning is False,
        ignored_keywords=header_names(enforcer.dropped),
    )
    rendered = renderer.finish(request, request, settings, [prompt], options)
    return structs.replace(rendered, preamble=plan.preamble, images=images)
