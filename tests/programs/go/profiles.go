// Writes a heap profile in both of Go's forms, and a CPU profile, into the directory that it is given.
package main

import (
	"os"
	"runtime"
	"runtime/pprof"
	"syscall"
)

var kept [][]byte

//go:noinline
func hoards() {
	for i := 0; i < 10000; i++ {
		kept = append(kept, make([]byte, 4096))
	}
}

// The profiler takes a sample for each 10 ms of CPU time, so this uses enough for many.
//
//go:noinline
func spins() {
	var usage syscall.Rusage
	for sum := 0; usage.Utime.Nano() < 300e6; {
		for i := 0; i < 1e7; i++ {
			sum += i
		}
		check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func create(name string) *os.File {
	file, err := os.Create(os.Args[1] + "/" + name)
	check(err)
	return file
}

func main() {
	hoards()
	runtime.GC()
	check(pprof.Lookup("heap").WriteTo(create("heap.pb.gz"), 0))
	check(pprof.Lookup("heap").WriteTo(create("heap.txt"), 1))
	check(pprof.StartCPUProfile(create("cpu.pb.gz")))
	spins()
	pprof.StopCPUProfile()
}
