// Recomputes each form's decision as it is edited. `decide` has the same rule as verify/fit.py.
function decide(statuses) {
  if (!statuses.length) return ["undecided", 0];
  const coverage = statuses.filter((status) => status === "verified").length / statuses.length;
  if (statuses.includes("failed")) return ["blocked", coverage];
  return [coverage < 1 ? "unresolved" : "fit", coverage];
}

function update(form) {
  const show = (selector, text) => (form.querySelector(selector).textContent = text);
  const statuses = [];
  const lines = ["version = 1"];
  let remark = "";
  for (const group of form.querySelectorAll("fieldset")) {
    const { evidence, waived, justification } = group.elements;
    const why = justification.value.trim();
    const isRecorded = evidence.selectedOptions[0].defaultSelected;
    evidence.dataset.status = evidence.value;
    group.classList.toggle("changed", !isRecorded);
    justification.parentElement.hidden = !waived.checked;
    justification.ariaInvalid = String(waived.checked && !why);
    lines.push("", `[${group.name}]`, `evidence = "${evidence.value}"`);
    if (waived.checked && why)
      lines.push("required = false", `justification = ${JSON.stringify(why)}`);
    else statuses.push(evidence.value);
    if (waived.checked && !why) remark = "A waiver needs a justification.";
    if (!("blank" in form.dataset) && (!isRecorded || waived.checked !== waived.defaultChecked))
      remark ||= "Edited: not as recorded.";
  }
  if (!statuses.length) remark = "Keep at least one required.";
  const [decision, coverage] = decide(statuses);
  show(".chip", decision);
  form.querySelector(".chip").dataset.status = decision;
  form.querySelector("meter").value = coverage;
  show(".coverage", statuses.length ? `${Math.round(coverage * 100)}% coverage` : "no coverage");
  show(".remark", remark);
  if ("blank" in form.dataset) show(".export", lines.join("\n"));
}

for (const element of document.querySelectorAll(".scripted")) element.hidden = false;
for (const group of document.querySelectorAll("fieldset")) group.disabled = false;
for (const form of document.forms) {
  form.addEventListener("input", () => update(form));
  form.addEventListener("reset", () => setTimeout(update, 0, form));
  form.addEventListener("submit", (event) => event.preventDefault());
  update(form);
}
