// A text and questions to try the page with.

import * as attachments from "./attachments.js";
import { byId } from "./dom.js";
import * as questions from "./questions.js";
import * as source from "./source.js";

const TEXT = `Subject: Charged twice for order 58213

On 3 March I ordered a standing desk for 420 euros, and it arrived on 9 March in good condition. My bank statement \
shows that you charged my card twice, on 3 March and again on 4 March.

I wrote to you on 10 March and called on 14 March. Your colleague promised an answer within two days, and I have heard \
nothing since. This is the third time that I am asking, and I am losing my patience.

Please refund the second payment by the end of the month, or I will ask my bank to reverse it.`;
const QUESTION = "How much did the desk cost?";
const TYPED_QUESTIONS = [
  {
    type: "choice",
    instructions: "What is this message about?",
    options: "billing: charges, refunds\nshipping: parcels\nlogin",
  },
  { type: "noul", instructions: "Does the customer ask for money back?", options: "" },
  { type: "score", instructions: "How does the customer feel?", options: "friendly\nneutral\nangry" },
];

export function setUp() {
  byId("sample").addEventListener("click", () => {
    const losses = ownWork();
    if (losses.length && !confirm(`Replace your ${new Intl.ListFormat("en").format(losses)} with the sample?`)) return;
    attachments.removeAll();
    source.replaceText(TEXT);
    questions.replace(TYPED_QUESTIONS);
    byId("question").value = QUESTION;
    byId("question").focus();
  });
}

/** The names of what the sample would replace, other than an earlier copy of itself. */
function ownWork() {
  const isSample = (written) => TYPED_QUESTIONS.some((sample) => JSON.stringify(sample) === JSON.stringify(written));
  const work = [
    !["", TEXT].includes(source.typedText()) && "text",
    attachments.total() && "files",
    !["", QUESTION].includes(byId("question").value.trim()) && "unsent question",
    !questions.written().every(isSample) && "typed questions",
  ];
  return work.filter(Boolean);
}
