// Keeps buffers, whose bytes come from malloc. It speaks as truth.h does, and on the line `leak` it goes on
// keeping them until V8 has compiled that function in every tier.
const kept = [];

function keepBuffers() {
  for (let i = 0; i < 20; i++) kept.push(Buffer.alloc(1 << 20));
}

function leakSlowly() {
  let sum = 0;
  for (let i = 0; i < 30; i++) sum += i * kept.length;
  kept.push(Buffer.alloc(5000, sum));
}

console.log("ready");
process.stdin.on("data", (line) => {
  if (line.includes("leak")) return setInterval(leakSlowly, 5);
  keepBuffers();
  console.log(`truth keepBuffers ${20 << 20}\ndone`);
});
