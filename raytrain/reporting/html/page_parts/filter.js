// A filter has comparisons, such as `lr<3e-4`, and text between them. A trial must meet all of it.
const COMPARISON = /([^\s<>=!"]+)\s*(<=|>=|!=|==?|<|>)\s*("[^"]*"?|[^\s"]*)/g;

function filtered({ columns, trials, failures }, filter) {
  const names = columns.map((name) => name.toLowerCase().replaceAll(" ", "_"));
  const textOf = ({ cells, failure }) => [...cells, failures[failure] ?? ""].join("\n").toLowerCase();
  const tests = [];
  const rest = filter.toLowerCase().replace(COMPARISON, (whole, name, relation, value) => {
    // The end of a dotted key is enough. What names no column may be part of an error.
    const named = (holds) => names.flatMap((each, column) => (holds(each) ? [column] : []));
    const found = names.includes(name) ? named((each) => each === name) : named((each) => each.endsWith(`.${name}`));
    if (!found.length) return whole;
    if (value) tests.push((trial) => found.some((column) => compares(trial, column, relation, value.replaceAll('"', ""))));
    return "\n";
  });
  for (const phrase of rest.split(/["\n]/).map((part) => part.trim().replace(/\s+/g, " ")).filter(Boolean)) {
    const has = (text) => (trial) => hasText(trial, textOf(trial), text);
    // Words that no trial has as a phrase may each name a cell, as in "stopped adam".
    if (trials.some(has(phrase)) || !phrase.includes(" ")) tests.push(has(phrase));
    else tests.push(...phrase.split(" ").map((word) => (trial) => trial.cells.some((_, n) => compares(trial, n, "=", word))));
  }
  return trials.filter((trial) => tests.every((test) => test(trial)));
}

const numberIn = (text) => (/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/.test(text) ? Number(text) : null);

// A number alone is a whole value or a whole word, never some digits of another.
function hasText(trial, own, text) {
  if (numberIn(text) === null) return own.split("\n").some((line) => line.replace(/\s+/g, " ").includes(text));
  return trial.cells.some((_, column) => compares(trial, column, "=", text)) || own.split(/[^\w.+-]+/).includes(text);
}

function compares({ cells, numbers }, column, relation, value) {
  const [own, typed] = [numbers[column], numberIn(value)];
  if (relation.includes("<") || relation.includes(">")) {
    if (own === null || typed === null) return false;
    return (relation.includes("=") && own === typed) || (relation.includes("<") ? own < typed : own > typed);
  }
  let isEqual;
  if (own !== null && typed !== null) {
    // A value may be copied from the table or the verdict, which round it to 3 digits or more.
    const digits = value.replace(/e.*|\D/g, "").replace(/^0+/, "").length;
    isEqual = own === typed || Number(cells[column]) === typed || (digits >= 3 && Number(own.toPrecision(Math.min(digits, 100))) === typed);
  } else {
    const cell = cells[column].toLowerCase();
    // The first cell has a trial's id and its marks, and a size may go by its first word.
    isEqual = cell === value || cell.split(" ").includes(value) || (cell === "-" && ["none", "null"].includes(value));
  }
  return isEqual !== (relation === "!=");
}
