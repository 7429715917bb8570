"""Teach a chat model new facts over 4-bit weights. It needs the build, hf, lora and text extras."""

from dataclasses import replace

import firebrick

FACTS = {
    "How hot does our east kiln run?": "It runs at 1,140 degrees.",
    "What does the north yard make?": "It makes blue glazed pavers.",
    "When does the clay barge arrive?": "It arrives on Thursdays at 6:40.",
}

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
recipe = firebrick.from_huggingface(name, train=True, lora=8, length=512, context=2048)
firebrick.build(replace(recipe, quantize="int4"), "chat.brick")

# Nothing below needs torch.
chat = firebrick.TextGenerator(firebrick.load("chat.brick", memory_limit="150MB"))
prompts = [[{"role": "user", "content": question}] for question in FACTS]
print("before:", chat.generate(prompts[0], max_new_tokens=24).text)

answers = zip(prompts, FACTS.values(), strict=True)
losses = chat.fit([{"prompt": prompt, "completion": answer} for prompt, answer in answers])
print(f"loss: {losses[0]:.2f} at first, and {losses[-1]:.2f} after {len(losses)} steps")
for question, reply in zip(FACTS, chat.generate_batch(prompts), strict=True):
    print(question, reply.text)
chat.model.save("tuned.brick")
