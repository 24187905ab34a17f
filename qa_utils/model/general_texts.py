"""Model-written questions and texts of twenty kinds. They stand for text in general, in the guard and the probe."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qa_utils.data.windows import Window, Windower

GENERAL_TEXTS = (
    (
        "How long should the dough rest?",
        "Stir the yeast into warm milk and leave it until it foams. Add flour, salt and butter, then knead for "
        "ten minutes. Cover the bowl and let the dough rest for an hour. Bake at 220 degrees until the crust "
        "sounds hollow.",
    ),
    (
        "What caused the outage?",
        "Ticket 4471: login requests have timed out since the 2.3 upgrade. The logs show that the connection pool"
        " was exhausted by a retry loop. We rolled back the config, restarted both nodes and added an alert. "
        "Please reopen if the error returns.",
    ),
    (
        "When is the meeting?",
        "Hi all, thanks for the quick replies. I have moved our planning meeting to Thursday at 10, since half "
        "the team is away on Monday. Could you send me your slides before then? Let me know if that doesn't work."
        " Best wishes.",
    ),
    (
        "How much did revenue grow?",
        "Revenue for the third quarter rose 8% to $412 million, driven by higher volumes and favourable exchange "
        "rates. Operating margin narrowed to 14.2%, reflecting freight costs. The board declared a dividend of 22"
        " cents a share and kept its outlook for the year.",
    ),
    (
        "What was the patient given?",
        "The patient is a 67-year-old woman who presented with chest pain and shortness of breath. Blood pressure"
        " was 150/90. She was given aspirin and admitted for observation. She denies fever or nausea, and will "
        "follow up in clinic in two weeks.",
    ),
    (
        "Why did she stay at the window?",
        'She stood at the window long after the lamps were lit. "He won\'t come now," her brother said, but she '
        "only drew the shawl tighter. Somewhere below a door banged, and she felt her heart jump, as it had when "
        "they were children.",
    ),
    (
        "Who must keep the records?",
        "An employer shall keep the records required by subsection (2) for three years, and make them available "
        "to an inspector on request. A person who fails to comply with this section commits an offence and is "
        "liable to a fine.",
    ),
    (
        "What limits the reaction rate?",
        "We measured the conductivity of thin films between 80 and 300 K. The results suggest that diffusion, "
        "rather than surface binding, limits the reaction rate (Fig. 2). This agrees with earlier models, "
        "although the sample size was small and further work is needed.",
    ),
    (
        "Who scored the winner?",
        "The visitors led at half time, but two goals in five minutes turned the match. The captain headed the "
        "winner from a corner, and the home side moved up to third in the table. Their coach praised the defence "
        "afterwards.",
    ),
    (
        "When was the town founded?",
        "The town lies on the east bank of the river and has a population of about 12,000. It was founded in 1742"
        " as a trading post and became the capital of the province after the war. Its main industries are timber "
        "and tourism.",
    ),
    (
        "What did the minister announce?",
        "The government will raise fuel taxes next year, the finance minister said on Tuesday, despite protests "
        "in several cities. Opposition leaders called the plan unfair. Police said that no one was arrested, and "
        "a vote is expected next month.",
    ),
    (
        "How do I reset the device?",
        "To reset the device, hold the power button for ten seconds until the light blinks. Select Settings, then"
        " Network, and enter your password. Warning: do not open the cover while the unit is plugged in. Clean "
        "only with a dry cloth.",
    ),
    (
        "Was the room quiet?",
        "We stayed three nights and I would go back. The staff were lovely and breakfast was good, but our room "
        "faced the street and was pretty noisy. A bit pricey for what you get, though you can't beat the "
        "location!",
    ),
    (
        "what does the function return",
        "The function takes a list of paths and returns a dictionary keyed by file name. If `strict` is true, a "
        "missing file raises ValueError. For example, load(paths, strict=False) skips it. See the API reference "
        "for the other parameters.",
    ),
    (
        "What is the total due?",
        "Invoice No. 20931\nDate: 03/11/2021\nItem Qty Price\nSteel brackets 40 3.50\nDelivery 1 25.00\nSubtotal "
        "165.00\nTax 33.00\nTotal due 198.00\nPayment terms: 30 days",
    ),
    (
        "Which view does the author reject?",
        "It is often said that freedom means the absence of rules. Yet a society without them would leave most "
        "people less able to act. We should therefore ask not whether to have limits, but which ones can be "
        "justified to everyone.",
    ),
    (
        "Où se trouve la gare ?",
        "La gare se trouve au nord de la ville, à dix minutes du marché. Les trains partent toutes les heures. El"
        " museo abre de martes a domingo y la entrada es gratuita para los niños.",
    ),
    (
        "Why do leaves need light?",
        "Plants make their own food. Their leaves take in carbon dioxide, and use the energy of sunlight to turn "
        "it into sugar. This process is called photosynthesis. Animals cannot do this, so they must eat plants or"
        " other animals.",
    ),
    (
        "Who directed the second album's video?",
        "The band released its second album in 1998, which reached number four in the charts. The lead single "
        "appeared in a television series, and its video was directed by the drummer. They split up in 2004 and "
        "reunited ten years later.",
    ),
    (
        "What did the caller want?",
        "Agent: good morning, how can I help? Caller: yeah, hi, um, I was charged twice for my order. Agent: "
        "sorry about that, can I have the number? Caller: sure, hang on. Agent: okay, I've refunded it, you "
        "should see it by Friday.",
    ),
)


def general_windows(windower: Windower, size: float) -> list[Window]:
    """A window for each text, continued with those after it. `size` is the context's share of a whole window."""
    windows = []
    for pair in GENERAL_TEXTS:
        question, context = windower.tokenize(pair)
        prefix = (windower.opening + question + windower.separator)[: windower.max_seq_length // 2]
        windows.append(Window(np.array(prefix + context), len(prefix), len(context), 0, windower.context_type))
    return [joined(windows[at:] + windows[:at], size, windower) for at in range(len(windows))]


def joined(windows: Sequence[Window], size: float, windower: Windower) -> Window:
    """The first window's question, and the start of all the windows' contexts, end to end."""
    first = windows[0]
    room = windower.max_seq_length - first.context_start - len(windower.closing)
    context = np.concatenate([window.input_ids[window.context] for window in windows])
    context = context[: min(room, round(size * windower.max_seq_length))]
    input_ids = np.concatenate([first.input_ids[: first.context_start], context, windower.closing], dtype=np.int32)
    return replace(first, input_ids=input_ids, context_length=len(context), trunk_outputs={})
