package app;

import java.awt.Font;
import java.awt.font.FontRenderContext;
import java.io.File;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.lang.reflect.Field;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.Deflater;
import java.util.zip.Inflater;
import library.Buffers;
import sun.misc.Unsafe;

/** Leaks native memory in each common way: `Leaks cold|hot|fonts FILE|spin`. It speaks as truth.h does. */
public final class Leaks {
    static final int COUNT = 50;
    static final List<Object> kept = new ArrayList<>();
    static Unsafe unsafe;
    static StackTraceElement[] trace;
    static volatile long sink;

    static native void leak(int bytes);

    /** Calls {@link #calledBack} from a native function of its own. */
    static native void callBack();

    static void directBuffer() { kept.add(Buffers.take(4096)); }

    static void unsafeMemory() { unsafe.allocateMemory(776); }

    static void jni() { leak(300); }

    static void inflater() { kept.add(new Inflater()); }

    static void deflater() { kept.add(new Deflater()); }

    static void calledBack() {
        Runnable lambda = () -> inlined();
        lambda.run();
    }

    static void inlined() { trace = new Throwable().getStackTrace(); leak(123); }

    static void round() {
        directBuffer();
        unsafeMemory();
        jni();
        inflater();
        deflater();
        callBack();
    }

    static void warmUp() {
        for (int i = 0; i < 20000; i++) {
            round();
            ((Deflater) kept.remove(kept.size() - 1)).end();
            ((Inflater) kept.remove(kept.size() - 1)).end();
        }
    }

    static void leakAll() {
        for (int i = 0; i < COUNT; i++) round();
        tell("app.Leaks.directBuffer", COUNT * 4096);
        tell("app.Leaks.unsafeMemory", COUNT * 776);
        tell("app.Leaks.jni", COUNT * 300);
        tell("app.Leaks.inlined", COUNT * 123);
        for (StackTraceElement at : trace) {
            System.out.println("at " + at.getClassName() + "." + at.getMethodName() + " " + Math.max(at.getLineNumber(), 0));
        }
        System.gc();
    }

    static void fonts(File file) throws Exception {
        for (int i = 0; i < COUNT; i++) {
            Font font = Font.createFont(Font.TRUETYPE_FONT, file).deriveFont(12f);
            kept.add(font.createGlyphVector(new FontRenderContext(null, true, true), "leak").getOutline());
            kept.add(font);
        }
    }

    static long mix(long value) { return value * 31 ^ value >>> 7; }

    /** Returns the CPU time that it took. Getting the clock and printing both load classes, so the caller does those. */
    static long spin(ThreadMXBean clock) {
        long begun = clock.getCurrentThreadCpuTime();
        while (clock.getCurrentThreadCpuTime() - begun < 2_000_000_000L) {
            for (int i = 0; i < 10000; i++) sink = mix(sink) + Integer.toString(i).hashCode();
        }
        return clock.getCurrentThreadCpuTime() - begun;
    }

    static void tell(String method, long figure) { System.out.println("truth " + method + " " + figure); }

    static boolean pause(String line) throws Exception {
        System.out.println(line);
        return System.in.read() >= 0;
    }

    public static void main(String[] arguments) throws Exception {
        System.loadLibrary("leak");
        Field field = Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        unsafe = (Unsafe) field.get(null);
        if (arguments[0].equals("hot")) warmUp();
        pause("ready");
        do {
            if (arguments[0].equals("fonts")) fonts(new File(arguments[1]));
            else if (arguments[0].equals("spin")) tell("app.Leaks.spin", spin(ManagementFactory.getThreadMXBean()));
            else leakAll();
        } while (pause("done"));
    }
}
