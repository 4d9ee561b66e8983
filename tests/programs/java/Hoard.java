package app;

import java.util.ArrayList;
import java.util.List;

/** Fills the Java heap, and nothing else: `Hoard KIB_PER_SECOND`. It ends by itself after two minutes. */
public final class Hoard {
    static final List<byte[]> kept = new ArrayList<>();

    public static void main(String[] arguments) throws InterruptedException {
        int bytes = Integer.parseInt(arguments[0]) * 1024 / 10;
        System.out.println("ready");
        for (int step = 0; step < 1200; step++) {
            kept.add(new byte[bytes]);
            Thread.sleep(100);
        }
    }
}
