// The reader's place is kept in the tab's history, so that it outlasts a reload.
const place = structuredClone(history.state) ?? { table: { column: null, direction: 1, filter: "", page: 0 }, charts: {}, isTall: false };

function savePlace() {
  if (JSON.stringify(place) !== JSON.stringify(history.state)) history.replaceState(structuredClone(place), "");
}

// Many systems hide their scroll bars, so a box says by itself that it has more.
function markOverflow() {
  for (const box of document.querySelectorAll(".scrolling, #chosen")) {
    const right = box.scrollLeft + box.clientWidth < box.scrollWidth - 2;
    const below = box.scrollTop + box.clientHeight < box.scrollHeight - 8;
    box.dataset.more = `${right ? "right" : ""} ${below ? "below" : ""}`.trim();
  }
}

for (const event of ["scroll", "resize", "toggle"]) addEventListener(event, markOverflow, true);

// A link leaves the address alone, since its hash names the chosen trial.
addEventListener("click", (event) => {
  const link = event.target.closest("nav a");
  if (!link) return;
  event.preventDefault();
  const section = document.querySelector(link.hash);
  section.tabIndex = -1;
  section.scrollIntoView();
  section.focus({ preventScroll: true });
});
