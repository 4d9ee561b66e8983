// Keeps buffers, whose bytes come from malloc. It speaks as truth.h does.
const kept = [];

function keepBuffers() {
  for (let i = 0; i < 20; i++) kept.push(Buffer.alloc(1 << 20));
}

console.log("ready");
process.stdin.on("data", () => {
  keepBuffers();
  console.log(`truth keepBuffers ${20 << 20}\ndone`);
});
