// Fit a name into a bar or beside a track, in a form that can be read and that no other name shares.

const FEWEST_CHARACTERS = 14; // of a name that is cut

const PARTS = [(name) => name.slice(name.lastIndexOf("/") + 1), (name) => name.split("/")[0]];
const CUTS = [
  (name, length) => `${name.slice(0, length - 1)}…`,
  (name, length) => `…${name.slice(1 - length)}`,
  (name, length) => `${name.slice(0, (length - 1) >> 1)}…${name.slice(-(length >> 1))}`,
];

// Returns a function that gives the best form of one of `names` for some pixels of room, or "" if there is none.
// `lastResort` gives a form that others may share.
function fitter(names, measure, lastResort = () => "") {
  const distinct = [...new Set(names)];
  const counts = new Map();
  function isDistinct(form, key, name, length) {
    if (!counts.has(key)) counts.set(key, Map.groupBy(distinct, (each) => form(each, length)));
    return counts.get(key).get(form(name, length)).length === 1;
  }
  return (name, room) => {
    if (measure(name) <= room) return name;
    const part = PARTS.find((form, at) => form(name) && measure(form(name)) <= room && isDistinct(form, at, name));
    if (part) return part(name);
    let length = Math.floor((name.length * room) / measure(name));
    while (length >= FEWEST_CHARACTERS && CUTS.some((form) => measure(form(name, length)) > room)) length -= 1;
    const cut = length >= FEWEST_CHARACTERS && CUTS.find((form, at) => isDistinct(form, `${at} ${length}`, name, length));
    return cut ? cut(name, length) : lastResort(name);
  };
}
