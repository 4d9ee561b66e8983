// Calls C, and has no use for its heap profile, so the linker turns that off. A line of input names what
// it is to do.
package main

// #include <stdlib.h>
// void calledBack(void);
// static __attribute__((noinline)) int after_callback(void) { calledBack(); void *volatile block = malloc(70000); return !block; }
import "C"

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"
)

var (
	cache   = map[int][]byte{}
	scratch []byte
)

func lookUp(name string) { C.CString(name) }

// The goroutine's stack is moved while C is waiting for this.
//
//export calledBack
func calledBack() { deepen(2000) }

//go:noinline
func deepen(depth int) (room [100]byte) {
	if depth > 0 {
		room = deepen(depth - 1)
	}
	return room
}

//go:noinline
func callC() {
	lookUp(strings.Repeat("x", 49_999))
	C.after_callback()
	fmt.Println("truth main.lookUp 50000\ntruth main._Cfunc_after_callback 70000")
}

// This is a leaf without a frame, so a walk by frame pointers would miss its caller.
//
//go:noinline
func mix(seed int) int {
	for round := 0; round < 300_000; round++ {
		seed = seed*31 + round
	}
	return seed
}

//go:noinline
func spin() {
	for round := 0; round < 1500; round++ {
		scratch = make([]byte, 100_000+mix(round)&1)
	}
}

//go:noinline
func remember(key int) { cache[key] = []byte(strings.Repeat("x", 20_000)) }

// Without a limit on the keys, the cache is a leak.
func serve(keys int) {
	for request := 0; ; request++ {
		scratch = make([]byte, 400_000)
		remember(request % keys)
		time.Sleep(5 * time.Millisecond)
	}
}

func main() {
	fmt.Println("ready")
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		switch input.Text() {
		case "c":
			callC()
		case "spin":
			spin()
		case "rate":
			fmt.Println("rate", runtime.MemProfileRate)
		case "leak":
			go serve(1 << 60)
		case "cache":
			go serve(300)
		}
		fmt.Println("done")
	}
}
