# Prompts for base models, which follow examples better than instructions. The examples are model-written.
# They keep the default prompts' tags, patterns and stop texts. Each template names its tags too, since a teacher or
# an external constructor gets no examples.
prompts:
  constructor:
    template: |-
      Passage:
      {document}

      Choose a short span that a reader could work out from the rest. Say how, then copy it between <span> and </span>.
    examples:
      - fields: {document: "The ridge stops the wet winds, so the valley behind it is dry and its farmers depend on wells."}
        reply: 'In "the valley behind it is dry", the stopped winds give away <span>dry</span>'
      - fields: {document: "The bridge was begun in 1884 and opened six years later, in 1890, at twice the planned cost."}
        reply: 'In "six years later, in 1890", the year of the start gives away <span>1890</span>'
      - fields: {document: "The king had no sons. When he died in 1135, the crown passed to his nephew."}
        reply: 'In "When he died in 1135", the passing of the crown gives away <span>died</span>'
    reply_start: 'In "'
  solver:
    template: |-
      Passage:
      {query}

      Work out the text that {mask} hides, then give it between <answer> and </answer>.
    examples:
      - fields: {query: "Ice is less [MASK] than water, so it floats and lakes freeze from the top.", mask: "[MASK]"}
        reply: "A thing floats when its density is lower than the liquid's. <answer>dense</answer>"
      - fields: {query: "Of its 40 seats the party kept a quarter, which left it [MASK] members.", mask: "[MASK]"}
        reply: "A quarter of 40 is 10. <answer>10</answer>"
      - fields: {query: "She studied law at the [MASK] of her home town, and took her degree in 1902.", mask: "[MASK]"}
        reply: "A degree in law is taken at a university. <answer>university</answer>"
  reviewer:
    template: |-
      Passage:
      {query}

      Attempt: {solution}
      Hidden text: {target}
      Check the attempt's reasoning, and name its first faulty step, if any. End with a score from 0 to 1, between <score> and </score>.
    examples:
      - fields:
          query: "Bees carry [MASK] between flowers, which lets the plants set seed."
          solution: "Bees make honey. <answer>honey</answer>"
          target: pollen
        reply: "It answers honey, but the hidden text is pollen. It ignores what plants need to set seed.\n<score>0</score>"
      - fields:
          query: "The train left at 9 and took two hours, arriving at [MASK]."
          solution: "Two hours after 9 is 11. <answer>11</answer>"
          target: "11"
        reply: "It answers 11, which is the hidden text. Adding the hours to the start is sound.\n<score>1</score>"
    reply_start: It answers
  fcp:
    template: |-
      Passage:
      {query}

      Work out the text that {mask} hides, then give it between <answer> and </answer>.
      Write the solution that would get this review: {critique}
